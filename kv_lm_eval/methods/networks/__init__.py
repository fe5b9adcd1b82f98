"""Networks that methods train. They need torch at import, so a method loads its own when it first runs."""
