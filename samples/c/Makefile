# Compiles an ONNX file and links a C program against it: make MODEL=path/to/model.onnx && build/run_model
# The program needs no CUDA headers or libraries.

MLCC ?= mlcc
MODEL ?= ../../build/cnn.onnx
MLCC_FLAGS ?= -t sm_90

.DELETE_ON_ERROR:

build/run_model: run_model.c build/model/libmodel.so
	$(CC) $(CFLAGS) -o $@ $< -Ibuild/model -Lbuild/model -lmodel -Wl,-rpath,'$$ORIGIN/model'

build/model/libmodel.so: $(MODEL)
	$(MLCC) compile $< $(MLCC_FLAGS) --name model -o build/model

.PHONY: clean
clean:
	rm -rf build
