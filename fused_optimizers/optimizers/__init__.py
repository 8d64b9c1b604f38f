"""The dedicated classes. Each is its stock optimizer, with `Accumulating` in front."""
