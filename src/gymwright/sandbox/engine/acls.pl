# Says that it has started, and then sets each attribute that it reads. See `_setting_acls` in snapshots.py.
use strict;

my $set = { x86_64 => 189, aarch64 => 6 }->{ $ARGV[0] } or exit 1;    # lsetxattr
binmode STDIN;
syswrite STDOUT, "\n";
$/ = "\0";
while (my $record = <STDIN>) {
    chomp $record;
    my ($name, $value, $path) = split / /, $record, 3;
    $value = pack 'H*', $value;
    syscall($set, $path, $name, $value, length $value, 0);
}
