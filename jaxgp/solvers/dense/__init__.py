"""`Dense`, and its algebra."""
