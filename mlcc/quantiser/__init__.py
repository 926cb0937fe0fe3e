"""`mlcc quantize`: from a float ONNX file to a quantised one. `command.py` has the steps in order."""
