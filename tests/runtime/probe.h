// Put ahead of the host runtime, so that a test sees its CUDA calls and can change their answers.
#pragma once
#include <cuda_runtime_api.h>

void probe_log(const char* word);
cudaError_t probe_launch(const cudaLaunchConfig_t* config, const void* kernel, void** arguments);
cudaError_t probe_free(void* pointer);
cudaError_t probe_record(cudaEvent_t event, cudaStream_t stream);
cudaError_t probe_elapsed(float* milliseconds, cudaEvent_t start, cudaEvent_t end);
cudaError_t probe_attribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t probe_current_device(int* ordinal);
cudaError_t probe_wait(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t probe_end_capture(cudaStream_t stream, cudaGraph_t* graph);

#ifndef PROBE_ITSELF
#define cudaLaunchKernelExC probe_launch
#define cudaEventRecord probe_record
#define cudaEventElapsedTime probe_elapsed
#define cudaDeviceGetAttribute probe_attribute
#define cudaStreamEndCapture probe_end_capture
#define cudaStreamBeginCapture(...) (probe_log("capture"), cudaStreamBeginCapture(__VA_ARGS__))
#define cudaGraphLaunch(...) (probe_log("graph"), cudaGraphLaunch(__VA_ARGS__))
#define cudaGraphExecKernelNodeSetParams(...) (probe_log("patch"), cudaGraphExecKernelNodeSetParams(__VA_ARGS__))
#define cudaMalloc(...) (probe_log("allocate"), cudaMalloc(__VA_ARGS__))
#define cudaStreamSynchronize(...) (probe_log("synchronise"), cudaStreamSynchronize(__VA_ARGS__))
#define cudaEventSynchronize(...) (probe_log("synchronise"), cudaEventSynchronize(__VA_ARGS__))
#define cudaStreamWaitEvent probe_wait
#define cudaGetDevice probe_current_device
#define cudaFree probe_free
#endif
