"""The only package that imports llama_cpp. Importing the package itself loads nothing native."""
