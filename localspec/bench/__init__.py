"""Measuring: speed beside the stock engine, the cost of a pass, and exactness."""
