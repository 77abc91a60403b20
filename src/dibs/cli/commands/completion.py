"""The `dibs completion` command, which prints a shell's completion script."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and ids in a shell.

    \b
    Examples:
      eval "$(dibs completion bash)"      # in ~/.bashrc
      eval "$(dibs completion zsh)"       # in ~/.zshrc
      dibs completion fish | source       # in ~/.config/fish/config.fish
    """
    kind = get_completion_class(shell)
    assert kind is not None
    print(kind(context.find_root().command, {}, "dibs", "_DIBS_COMPLETE").source())
