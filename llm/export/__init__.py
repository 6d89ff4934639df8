"""The `quant` command: from arguments and files to the `quantization` package, and back."""
