"""The parts of the toolkit that need a Hopper GPU: wgmma, and the tiles that TMA moves."""
