"""What is a pattern written with? `stratagem.authoring` makes it public."""
