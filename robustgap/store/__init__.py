"""Run folders on disk. Only `store.tensors` imports torch."""
