"""RULER (Hsieh et al., 2024): its 13 generators, official files and scores."""
