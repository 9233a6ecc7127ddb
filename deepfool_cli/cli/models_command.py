"""deepfool models"""

import logging

import click

from .options import Unambiguous
from .streams import console

log = logging.getLogger(__name__)


@click.group(invoke_without_command=True)
@click.pass_context
def models(context: click.Context) -> None:
    """List the models, or fetch weights for offline runs."""
    if context.invoked_subcommand is None:
        context.invoke(list_models)


@models.command("list")
def list_models() -> None:
    """Every torchvision classifier and weights entry."""
    with console() as out:
        from ..models.zoo import preset_of, torchvision_entries, torchvision_names

        lines = [f"{'model':46}{'top-1':>6}{'params':>9}{'resize':>8}{'crop':>6}"]
        for architecture in torchvision_names():
            entries = torchvision_entries(architecture)
            default = entries.pop("DEFAULT")
            for name, entry in entries.items():
                preset, accuracy = preset_of(entry), entry.meta["_metrics"]["ImageNet-1K"]["acc@1"]
                lines.append(
                    f"{architecture + ':' + name:46}{accuracy:6.1f}{entry.meta['num_params'] / 1e6:8.1f}M"
                    f"{preset['resize']:8}{preset['crop']:6}{'  default' * (entry is default)}"
                )
        out.write("\n".join(lines) + "\n")
        log.info("--model also takes timm:NAME, or a model card for your own code")


@models.command(cls=Unambiguous)
@click.argument("name")
@click.option(
    "--to", "folder", type=click.Path(file_okay=False), metavar="DIR", help="Also copy them here, with a card."
)
def fetch(name: str, folder: str | None) -> None:
    """Download a model's weights, so that later runs need no network.

    Prints the path of the weights, or with --to the path of the card to give to --model.
    """
    with console() as out:
        from ..models.fetch import fetch

        out.write(fetch(name, folder, out.shows_progress) + "\n")
