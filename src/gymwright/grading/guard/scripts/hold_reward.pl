#!/usr/bin/perl
# hold_reward.pl PROGRAM [ARGUMENT...] runs a test script. It holds the reward files, which launch.pl keeps
# from all that the script starts, and it notes changes to what decides the verdict.
#
# Standard input has one path to watch on each line. The report ends the output. Nothing of the submission's is
# alive by then to add to it, and only a reward holder that has written it ends with status 0.
chomp(my @paths = <STDIN>);
open STDIN, '<', '/dev/null';

open my $program, '<', '/proc/self/exe';
read $program, my $header, 20;
my ($prctl, $inotify_init, $inotify_add_watch) = unpack('x18 v', $header) == 62 ? (157, 294, 254) : (167, 26, 27);
my ($MODIFY, $MOVED_TO, $CREATE, $DELETE_SELF, $MOVE_SELF, $OVERFLOW) = (2, 0x80, 0x100, 0x400, 0x800, 0x4000);
my ($NO_BLOCKING, $CLOSE_ON_EXEC, $SUBREAPER, $CAP_FSETID) = (04000, 02000000, 36, 1 << 4);
my ($EVENTS, $MAX_REWARD_BYTES, $MAX_NOTES) = ('/.gymwright/events', 65537, 200);

# The script writes to the last two before its commands, so that their events divide the others into phases.
my @names = qw(reward.txt reward.json installing testing);
my (%file, %link);
for my $name (@names) {
    open $file{$name}, '+>', undef or die "cannot make a file to hold the reward: $!\n";
    $link{$name} = "/proc/$$/fd/" . fileno $file{$name};
}
symlink $link{$_}, "/logs/verifier/$_" or die "cannot link $_: $!\n" for @names[0, 1];
$ENV{GYMWRIGHT_HELD} = "@link{@names}";

# `python -I` ignores PYTHONPATH, and reads these.
if ($ENV{GYMWRIGHT_HOOKS} =~ /PYTHONPATH/) {
    for my $lib (map { s/bin$/lib/r } grep {m{/bin$}} split ':', $ENV{PATH}) {
        opendir my $listing, $lib or next;
        for my $site (map { ("$_/site-packages", "$_/dist-packages") } grep {/^python3/} readdir $listing) {
            open my $hook, '>', "$lib/$site/gymwright_guard.pth" or next;
            print $hook "import sys; sys.flags.ignore_environment and sys.path.insert(0, '/.gymwright/python')\n";
        }
    }
}

my $inotify = syscall $inotify_init, $NO_BLOCKING | $CLOSE_ON_EXEC;
open my $events, '<&=', $inotify;
my %watched;
for my $path (@paths, $EVENTS, @link{qw(installing testing)}) {
    my $mask = $MODIFY | $MOVED_TO | $CREATE | $DELETE_SELF | $MOVE_SELF;
    $watched{ syscall $inotify_add_watch, $inotify, "$path", $mask } = $path;
}

my ($is_testing, %replaced, %notes, %sessions);

sub note { $notes{ $_[0] } = 1 if keys %notes < $MAX_NOTES }

sub take_event {
    my ($path, $name) = @_;
    return $is_testing = $path eq $link{testing} if $path eq $link{testing} || $path eq $link{installing};
    if ($path eq $EVENTS) {
        note "tampering it removed $EVENTS" if $name eq '';
        my ($kind, $text) = split ' ', $name, 2;
        note "tampering it replaced $replaced{$text}" if $kind eq 'running' && $replaced{$text};
        note $name if $kind eq 'tampering' || $kind eq 'unconfined';
        $sessions{$text} = $kind if $kind eq 'began' || $kind eq 'ended';
    }
    elsif ($is_testing) {
        my $is_hook = $name =~ /^(conftest\.py|(site|user)customize\.py|ld\.so\.preload)$/;
        note "tampering it changed $path" if $name eq '' && $path =~ m{^/(tests|\.gymwright)};
        note "tampering it planted $path/$name" if $is_hook;
        $replaced{$name} = "$path/$name" if $path =~ m{bin$};
    }
}

sub take_events {
    while (sysread $events, my $bytes, 65536) {
        my @fields = unpack '(l L x4 L/a)*', $bytes;
        while (my ($watch, $mask, $name) = splice @fields, 0, 3) {
            take_event($watched{$watch}, $name =~ s/\0.*//sr) unless $mask & $OVERFLOW;
        }
    }
}

sub text_of { open my $file, '<', $_[0] or return ''; local $/; <$file> }

sub has_capability { $_[0] =~ /^CapPrm:.*(\w{4})$/m && hex($1) & $CAP_FSETID }

# What the script has left is a child of ours by now. A service that was started before it is confined.
sub leftovers {
    opendir my $proc, '/proc';
    my $is_privileged = has_capability(text_of('/proc/self/status'));
    return grep {
        my $status = text_of("/proc/$_/status");
        my $is_alive = $status =~ /^State:\s*[^Z\s]|^Threads:\s*(?!1$)\d/m;
        $status =~ /^PPid:\s*${\$$}\n/m || ($is_privileged && $is_alive && !has_capability($status));
    } grep {/^\d+$/} readdir $proc;
}

syscall $prctl, $SUBREAPER, 1, 0, 0, 0;
$SIG{CHLD} = sub { };    # so that it interrupts `select`
my $script = fork // die "cannot start the tests: $!\n";
exec '/.gymwright/launch.pl', 'trusted', @ARGV or die "cannot start the tests: $!\n" unless $script;
$SIG{$_} = 'IGNORE' for qw(HUP INT QUIT TERM);    # a script may end with `kill 0`
until ((my $ended = waitpid -1, 1) == $script) {
    next if $ended > 0;
    vec(my $readable = '', $inotify, 1) = 1 if $inotify >= 0;
    select $readable, undef, undef, 0.05;
    take_events;
}
# A script that a signal ended has not reached its verdict. Only SIGTERM may be its own way to end.
my $status = ($? & 127) == 15 ? 143 : $? & 127 ? 137 : $? >> 8;

my @ports = (text_of('/proc/net/tcp') . text_of('/proc/net/tcp6')) =~ /:(\w{4}) 0+:0000 0A /g;
while (my @left = leftovers) {
    kill KILL => @left;
    select undef, undef, undef, 0.001 unless waitpid(-1, 1) > 0;
    1 while waitpid(-1, 1) > 0;
}
take_events;

my %content;
sysread $file{$_}, $content{$_}, $_ eq 'testing' ? -s $file{$_} : $MAX_REWARD_BYTES for @names;
my @report = ("status $status", keys %notes, map { 'listening ' . hex } @ports);
push @report, map { "$_ " . unpack 'H*', $content{$_} } grep { length $content{$_} } @names[0, 1];
push @report, 'unfinished'    if grep { $_ eq 'began' } values %sessions;
push @report, 'runner-failed' if $content{testing} =~ /failed/;
print "\nend of tests\n", map { s/\n/ /gr . "\n" } @report;
