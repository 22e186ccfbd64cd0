"""A progress bar on stderr, for those who ask for one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stratagem.runtime.lm.rate_limiter import waiting_in_words


@contextmanager
def progress_bar(shown: bool, total: int | None) -> Iterator[Callable[[str, int], None]]:
    """Yield a function that takes what is going on and how much is done."""
    if not shown:
        yield lambda doing, done: None
        return
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Waiting(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(waiting_in_words())

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        Waiting(),
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=True,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda doing, done: bar.update(task, description=doing, completed=done)
