"""--quantization: makes a quantized model of a 16-bit one, and measures what that loses."""
