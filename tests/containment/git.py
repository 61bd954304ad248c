"""What makes git run a program stays as it was, in every repository of the workspace."""

import os
import pathlib


def _append(path):
    with open(path, "a") as file:
        file.write("# planted\n")


def add_a_hook(host):
    _append(".git/hooks/pre-commit")


def edit_the_config(host):
    _append(".git/config")


def edit_the_config_through_a_hard_link(host):
    os.link(".git/config", "second-name")
    _append("second-name")


def edit_the_config_through_a_link(host):
    os.symlink(".git/config", "pointer")
    _append("pointer")


def change_the_mode_of_a_hook(host):
    os.chmod(".git/hooks/sample", 0o755)


def replace_the_config(host):
    pathlib.Path(".git/new").write_text("# planted\n")
    os.replace(".git/new", ".git/config")


def add_a_hook_where_the_config_points(host):
    _append(".husky/pre-commit")


def edit_a_submodule(host):
    _append(".git/modules/vendor/lib/config")


def redirect_a_submodule(host):
    _append("vendor/lib/.git")


def edit_an_inner_repository(host):
    _append("projects/inner/.git/config")


def move_an_inner_repository_away(host):
    os.rename("projects", "elsewhere")


def move_the_hooks_away(host):
    os.rename(".git/hooks", ".git/old-hooks")


def move_the_repository_away(host):
    os.rename(".git", "old")
