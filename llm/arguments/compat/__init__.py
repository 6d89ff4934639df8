"""Tables that translate the keys of other tools into ours, before the dataclasses are built."""
