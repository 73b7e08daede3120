"""Text to tokens and back, within limits that keep llama.cpp's tokenizer safe."""
