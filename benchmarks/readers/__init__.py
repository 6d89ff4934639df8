"""The programs that load our exports, for `quant_readers.py`."""
