"""One adapter for each HTTP API. Each reads a body into a `Job`, and writes chunks in the API's shapes."""
