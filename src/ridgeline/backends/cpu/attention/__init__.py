"""Flash attention over ragged or paged keys. Ops describe a call to `core.prepare`."""
