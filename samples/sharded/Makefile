# make MODEL=model.onnx && mpiexec -n 2 build/run
MODEL ?= build/cnn.onnx
BUILD ?= build
TARGET ?= cpu
DEVICES ?= 2

$(BUILD)/run: run.c mpi_transport.h $(BUILD)/model/libmodel.so
	mpicc -std=c11 -Wall -O2 -I$(BUILD)/model run.c -L$(BUILD)/model -lmodel -Wl,-rpath,'$$ORIGIN/model' -o $@

$(BUILD)/model/libmodel.so: $(MODEL)
	mlcc compile $< --name model -t $(TARGET) --devices $(DEVICES) --split tensor -o $(BUILD)/model

build/cnn.onnx:
	python ../make_cnn.py $@
