"""The building blocks of a pattern, which `stratagem.authoring` exports."""
