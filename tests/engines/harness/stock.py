"""What shards are compared with: the engine's own load of their source."""

from moeconv.engines.serving import command, find_engine


def stock_command(manifest, source):
    """With the sizes and the kernel that the shards are served with."""
    return command(find_engine(manifest.engine), manifest, str(source), None, ())
