"""Models in llama.cpp: loading, contexts, slots and passes."""
