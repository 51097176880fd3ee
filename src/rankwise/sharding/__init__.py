"""Assignment of index stream positions to ranks. Pure arithmetic, with no inter-process communication."""
