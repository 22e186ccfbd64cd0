"""Write the manual's tables and the README's plot from the raw results."""

from publishing.page import PAGE, rewritten
from publishing.plot import draw

if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
    draw(PAGE.with_name("headline.svg"))
