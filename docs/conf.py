"""Sphinx's settings. Its source folder is the repository's root, so that links work there as they do in a viewer."""

import jaxkern

project = "jaxkern"
version = release = jaxkern.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.doctest", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["*.md", "docs/*"]
exclude_patterns = [".*", "build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3

default_role = "literal"  # Docstrings mark code with single backticks.
autodoc_default_options = {"members": True}
autodoc_member_order = "groupwise"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # The docstrings give shapes and dtypes, which say more.
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"

doctest_global_setup = "import jax, jax.numpy as jnp, jaxkern"
