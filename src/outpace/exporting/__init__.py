"""`export`: a policy as an ONNX file that takes raw observations and gives the env's actions."""
