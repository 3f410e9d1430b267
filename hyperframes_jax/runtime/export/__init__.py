"""Export the step of a forecaster or a detector as one StableHLO or ONNX file that runs without this package."""
