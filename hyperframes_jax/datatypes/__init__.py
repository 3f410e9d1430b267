"""The data types that the layers exchange: `Scan`, `Targets` and `Hyperframe`. They depend on NumPy only."""
