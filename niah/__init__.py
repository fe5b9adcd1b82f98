"""Needle in a haystack: a fact hidden in prose, at several lengths and depths."""
