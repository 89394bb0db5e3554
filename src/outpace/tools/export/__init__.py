"""`outpace export`: a policy as an ONNX file."""
