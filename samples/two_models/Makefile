# Compiles two models and links both into one C program. A second `make` rebuilds only what changed.

MLCC ?= mlcc
PYTHON ?= python3
TARGET ?= sm_90
MODELS := digits animals
LIBRARIES := $(foreach model,$(MODELS),build/$(model)/lib$(model).so)

.DELETE_ON_ERROR:

build/classify: classify.c $(LIBRARIES)
	$(CC) $(CFLAGS) -o $@ $< $(foreach model,$(MODELS),-Ibuild/$(model) -Lbuild/$(model) -l$(model) -Wl,-rpath,'$$ORIGIN/$(model)')

# The dependency file adds what Make cannot see: the model's external data.
define compile_model
build/$1/lib$1.so: models/$1.onnx
	$$(MLCC) compile $$< -t $$(TARGET) --precision fp16 --dim batch=1 -o build/$1 --depfile build/$1.d
endef
$(foreach model,$(MODELS),$(eval $(call compile_model,$(model))))
-include $(MODELS:%=build/%.d)

# Stand-ins with random weights, made only if you have put no model of your own there.
models/digits.onnx:
	$(PYTHON) ../make_cnn.py $@ --seed 1
models/animals.onnx:
	$(PYTHON) ../make_cnn.py $@ --seed 2

.PHONY: clean
clean:
	rm -rf build
