#!/usr/bin/perl
# launch.pl MODE PROGRAM [ARGUMENT...] runs a program with the guard's hooks in its environment.
#
# With the mode `confined`, neither it nor its children can reach the reward. The reward files are links into
# /proc/PID/fd of the reward holder, and Linux lets a process follow those only if it may trace their owner.
# It may not, once it lacks a capability that the owner has, or has entered a Landlock domain. For the same
# reason, it cannot touch the memory or the descriptors of the test script.
my ($mode, @command) = @ARGV;

open my $program, '<', '/proc/self/exe';
read $program, my $header, 20;
my ($prctl, $capget, $capset) = unpack('x18 v', $header) == 62 ? (157, 125, 126) : (167, 90, 91);
my ($DEATH_SIGNAL, $NO_NEW_PRIVILEGES, $CAP_FSETID, $LANDLOCK_REFER) = (1, 38, 1 << 4, 1 << 13);

sub drop_capability {
    my ($version, $sets) = (pack('Li', 0x20080522, 0), "\0" x 24);
    syscall $capget, $version, $sets;
    my ($effective, $permitted, @rest) = unpack 'L6', $sets;
    $sets = pack 'L6', $effective & ~$CAP_FSETID, $permitted & ~$CAP_FSETID, @rest;
    return $permitted && syscall($capset, $version, $sets) == 0;
}

# For a user with no capabilities. The one right that the domain governs is granted everywhere.
sub enter_landlock {
    sysopen my $root, '/', 0;
    my ($governed, $rule) = (pack('Q', $LANDLOCK_REFER), pack('Ql', $LANDLOCK_REFER, fileno $root));
    my $rules = syscall 444, $governed, 8, 0;
    return $rules >= 0 && syscall(445, $rules, 1, $rule, 0) == 0 && syscall(446, $rules, 0) == 0;
}

if ($mode eq 'confined') {
    # In `if tests; then echo 1; fi > reward.txt`, the tests would inherit the reward as their output.
    my %held = map { join(' ', (stat)[0, 1]) => 1 } split ' ', delete $ENV{GYMWRIGHT_HELD} // '';
    open STDERR, '>', '/dev/null' if $held{ join ' ', (stat STDERR)[0, 1] };
    open STDOUT, '>&', \*STDERR if $held{ join ' ', (stat STDOUT)[0, 1] };
    syscall $prctl, $NO_NEW_PRIVILEGES, 1, 0, 0, 0;
    drop_capability() or enter_landlock() or open my $note, '>', '/.gymwright/events/unconfined';
}

# A subshell would have become its last program, so `(server) & kill $!` is meant for that.
syscall $prctl, $DEATH_SIGNAL, 15, 0, 0, 0 if delete $ENV{GYMWRIGHT_IN_SUBSHELL};

my %hooks = (
    PYTHONPATH   => [':', '/.gymwright/python'],
    NODE_OPTIONS => [' ', '--require=/.gymwright/node_test.js'],
    GOFLAGS      => [' ', '-exec=/.gymwright/go_test.pl'],
);
for my $name (split ' ', $ENV{GYMWRIGHT_HOOKS}) {
    my ($separator, $hook) = @{ $hooks{$name} };
    $ENV{$name} = join $separator, $hook, grep { $_ ne $hook } split $separator, $ENV{$name};
}

exec { $command[0] } @command;
print STDERR "$command[0]: $!\n";
exit($! == 2 ? 127 : 126);
