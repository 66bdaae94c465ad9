"""The proof that a replay is safe."""
