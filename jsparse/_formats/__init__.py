"""The pytrees that hold sparse data, and their conversions."""
