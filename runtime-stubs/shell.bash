# Run before each command: it restores the shell's state, and arranges for that to be saved.
# `src/terminal/shell.rs` writes the fields that it reads from descriptor 63, and reads the records that it adds there.

for _toolcell_field in variables definitions folder has_input is_saved workdir command; do
  IFS= read -rd '' -u 63 "_toolcell_$_toolcell_field" || _toolcell_waits=1
done

_toolcell_record() {
  builtin local IFS=$'\n' _toolcell_name
  builtin printf '\0v'
  builtin export -p
  # A virtual environment's `deactivate` needs these.
  for _toolcell_name in "${!_OLD_VIRTUAL_@}"; do
    builtin declare -p "$_toolcell_name"
  done
  builtin printf '\0a'
  builtin alias -p
  # Asked first, since the list costs a fork.
  if builtin compgen -A function -X '_toolcell_*' >/dev/null; then
    for _toolcell_name in $(builtin compgen -A function -X '_toolcell_*'); do
      builtin printf '\0f%s\n' "$_toolcell_name"
      builtin declare -pf -- "$_toolcell_name"
    done
  fi
  builtin printf '\0d'
  builtin pwd
  builtin printf '\0.\0'
} >&63

_toolcell_save() {
  builtin local -
  builtin set -f +aeux
  [[ $_toolcell_is_saved ]] || {
    [[ -z $_toolcell_has_password ]] || builtin unset -f sudo
    builtin trap "" XFSZ
    _toolcell_record
  }
  _toolcell_is_saved=1
  builtin return "$1"
}

# Functions may have been written with it.
shopt -s extglob
eval "$_toolcell_definitions"$'\n:' 2>/dev/null || _toolcell_is_damaged=1
builtin shopt -u extglob
builtin eval "$_toolcell_variables" 2>/dev/null
if [[ -z $_toolcell_variables || $_toolcell_is_damaged ]]; then
  # As a login shell does, but without losing the interpreter's place on the path.
  _toolcell_path=$PATH
  {
    . /etc/profile
    [[ $PATH == "$_toolcell_path" ]] || PATH=$_toolcell_path:$PATH
    for _toolcell_file in ~/.bash_profile ~/.bash_login ~/.profile; do
      [[ -r $_toolcell_file ]] && {
        . "$_toolcell_file"
        break
      }
    done
  } </dev/null >/dev/null 2>&1 63>&-
  [[ $_toolcell_variables ]] || _toolcell_record 2>/dev/null
fi

# It authenticates on its own, so that the password cannot end up as the input of the program that sudo runs.
# Both are children of one shell, which is what sudo remembers a password by when there is no terminal.
[[ -z $_toolcell_has_password ]] || sudo() {
  command sudo -S -p '' -v < <({ IFS= builtin read -rd '' && builtin printf '%s\n' "$REPLY"; } 2>/dev/null </dev/fd/63) &&
    command sudo -n "$@"
  builtin return
}

builtin shopt -s expand_aliases
builtin trap '{ _toolcell_save 0; } 2>/dev/null' EXIT

[[ -z $_toolcell_waits ]] || command exec 3<&0
# Some programs, such as ripgrep, take any pipe for their input.
[[ $_toolcell_has_input ]] || command exec </dev/null
if [[ $_toolcell_waits ]]; then
  IFS= builtin read -rd '' -u 3 _toolcell_workdir && IFS= builtin read -rd '' -u 3 _toolcell_command || builtin exit
  command exec 3<&-
  SECONDS=0
fi

_toolcell_before=${OLDPWD-}
until [[ -z $_toolcell_folder ]] || builtin cd -- "$_toolcell_folder" 2>/dev/null; do
  _toolcell_folder=${_toolcell_folder%/*}
  builtin printf 'm\0' >&63
done
if [[ $_toolcell_workdir ]] && ! builtin cd -- "$_toolcell_workdir" 2>/dev/null; then
  builtin printf 'w%s\0' "$PWD" >&63
  builtin exit 1
fi
OLDPWD=$_toolcell_before
