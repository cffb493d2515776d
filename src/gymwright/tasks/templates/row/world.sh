# Makes a row's world, in the work directory. It adds the bug on standard input, if there is one, and removes
# all that would give the fix away. $HIDDEN and $FIXED list the hidden tests and the files of the fix.
set -ef
IFS=$'\n'
rm -rf -- .git $HIDDEN
[[ -z $HAS_BUG ]] || git apply --whitespace=nowarn -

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
git -c user.name=gymwright -c user.email=gymwright@localhost -c gc.auto=0 commit --quiet -m 'Initial commit'
git repack -adq --window=0
