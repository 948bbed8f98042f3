"""What several commands take alike."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path)
