# Listens on the container's loopback, and carries each connection over standard input and output.
# A frame is a connection's number, a length, and that many bytes. An empty one ends the connection.
use strict;
use IO::Select;
use IO::Socket::INET;

$SIG{PIPE} = 'IGNORE';
$| = 1;
my $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 64) or die "$!\n";
my $watched = IO::Select->new($listener, \*STDIN);
my (%sockets, %numbers, $count);
my $input = '';
print pack('NN', 0, 0);
while (1) {
    for my $ready ($watched->can_read) {
        if ($ready == $listener) {
            my $socket = $listener->accept or next;
            $sockets{ $numbers{$socket} = ++$count } = $socket;
            $watched->add($socket);
        } elsif ($ready == \*STDIN) {
            sysread(STDIN, $input, 65536, length $input) or exit;
            while (length $input >= 8) {
                my ($number, $size) = unpack('NN', $input);
                last if length $input < 8 + $size;
                my $data = substr(substr($input, 0, 8 + $size, ''), 8);
                my $socket = $sockets{$number} or next;
                if ($size) { print $socket $data; next }
                $watched->remove($socket);
                delete $numbers{ delete $sockets{$number} };
                close $socket;
            }
        } elsif (my $number = $numbers{$ready}) {
            my $data = '';
            sysread($ready, $data, 65536) or $watched->remove($ready);
            print pack('NN', $number, length $data), $data;
        }
    }
}
