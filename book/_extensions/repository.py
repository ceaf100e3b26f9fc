"""Link each page to its source in whichever repository builds the site."""

import os


def link_to_repository(app, config):
    if repository := os.environ.get("GITHUB_REPOSITORY"):
        config.html_theme_options |= {
            "repository_url": f"{os.environ['GITHUB_SERVER_URL']}/{repository}",
            "repository_branch": os.environ["GITHUB_REF_NAME"],
            "use_repository_button": True,
            "use_edit_page_button": True,
        }


def setup(app):
    app.connect("config-inited", link_to_repository)
    return {"parallel_read_safe": True}
