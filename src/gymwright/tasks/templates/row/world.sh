# Makes a row's world, in the work directory. It adds the bug on standard input, if there is one, and removes
# all that would give the fix away. $HIDDEN and $FIXED list the hidden tests and the files of the fix.
set -ef
IFS=$'\n'
tag=$(git describe --tags --abbrev=0 2> /dev/null) || tag=
rm -rf -- .git .pytest_cache $HIDDEN
# All of the project's bytecode goes, since a gap in it would show which files to fix.
find . -name '*-packages' -prune -o -name __pycache__ -prune -exec rm -rf -- {} +

if [[ $HAS_BUG ]]; then
  # So would the times of the files and their folders. chmod gives every module a new time of status change.
  for file in $FIXED; do
    for path in "./$file" "$(dirname "./$file")"; do
      [[ ! -e $path ]] || { dated+=("$path"); touch -r "$path" "/tmp/time${#dated[@]}"; }
    done
  done
  git apply --whitespace=nowarn -
  for at in "${!dated[@]}"; do touch -c -r "/tmp/time$((at + 1))" "${dated[at]}"; done
  find . -name '*-packages' -prune -o -type f -name '*.py' -exec chmod u+r {} +
fi

# Bytecode and installed copies may have been made from the right code.
for file in $FIXED; do
  module=${file#src/} name=${file##*/}
  for copy in "*-packages/$module" "*/build/lib*/$module"; do copies+=(-o -path "$copy"); done
  for source in "$PWD/$file" "*-packages/$module"; do
    copies+=(-o -path "${source}c" -o -path "${source%/*}/__pycache__/${name%.py}.*")
  done
done
for copy in $(find / -xdev -type f \( -false "${copies[@]}" \)); do
  rm -- "$copy"
  for file in $FIXED; do [[ $copy != */"${file#src/}" || ! -f $file ]] || cp -- "$file" "$copy"; done
done

# Agents use `git diff`, so the tree gets a history of one commit.
git config --global --add safe.directory "$PWD"
git init --quiet --template= .
mkdir .git/info && printf '%s\n' __pycache__ /.venv > .git/info/exclude
git add --all
git=(git -c user.name=gymwright -c user.email=gymwright@localhost -c gc.auto=0)
"${git[@]}" commit --quiet -m 'Initial commit'
# Projects that use versioneer or setuptools-scm ask git for their version.
[[ -z $tag ]] || "${git[@]}" tag --message "$tag" -- "$tag"
git repack -adq --window=0
