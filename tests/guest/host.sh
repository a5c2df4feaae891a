# The package under systemd, with Docker and with DarkShell's nesting.
source common.sh

as_user() { ssh plain@localhost "$@" 2>&1; }

install_sandtrail
is "a fresh install with no runtime is ready" 0 "$(status_of sandtrail status)"
systemctl start --no-block docker
has "doctor knows that a user needs no sudo" "no sudo is needed" "$(as_user sandtrail doctor)"

cp $CONFIG sample.toml
printf 'version = 1\n' >/etc/sandtrail/baseline.toml
install -D /dev/stdin /etc/sandtrail/agents/scout.toml <<<$'name = "scout"\nprogram = ["^scout"]'
sed -E 's/^#([a-z[])/\1/' sample.toml >$CONFIG
systemctl restart sandtrail
parts=$(sandtrail status --json | jq -r '.parts[] | .part + " " + .state' | grep -E '^(export|config|disk)' | paste -sd ,)
is "every line of the sample config can be uncommented" "disk ok,config ok,export ocsf at /var/log/sandtrail/events.ocsf ok" "$parts"
is "the default data_dir moves no socket" 0 "$(status_of test -S /run/sandtrail/ingest/ingest.sock)"

printf 'version = 1\ndata_dir = "/srv/trails"\n' >$CONFIG
systemctl restart sandtrail 2>/dev/null
is "a data_dir that the unit may not write to stops it once" "failed 78" "$(systemctl is-active sandtrail) $(systemctl show -P ExecMainStatus sandtrail)"
has "the journal has the fix as an error" "ReadWritePaths=/srv/trails" "$(journalctl -p err -u sandtrail)"

printf 'version = 1\n[daemon]\nexports = ["ocsf=/var/log/closed.ocsf"]\n' >$CONFIG
systemctl restart sandtrail
has "a destination that cannot be opened is a warning" "closed.ocsf" "$(journalctl -p warning -u sandtrail)"
echo 'labels = [' >>$CONFIG
is "a reload with a typo fails" 1 "$(status_of systemctl reload sandtrail)"
has "a user's run goes on, from the kernel" "1 file changed" "$(as_user 'sandtrail run -- touch made')"
sed -i '$d' $CONFIG

systemctl start docker
import_image
mkdir -p /srv/project
for name in first second; do
  rm -f /srv/project/*
  docker run --rm --name $name $RECORD --network none -v /srv/project:/work -w /work tools sh -c 'echo >one; echo >two'
  wait_for has_state $name stopped
done
is "the runtime's set-up is its housekeeping" "runtime" \
  "$(sandtrail events --all --json first | jq -rs '[.[] | select(.source == "kernel" and .process.exe != "/bin/busybox") | .cause.owner] | unique[]')"
is "a container's changes are its workload's" "/work/one /work/two" "$(changes first)"
sandtrail baseline first -o baseline.toml
is "two identical containers have no diff" 0 "$(status_of sandtrail diff second --baseline baseline.toml)"
has "why takes the host's path of a bind mount" "/work/one" "$(sandtrail why /srv/project/one 2>&1)"
has "another user's sandbox gets a hint" "readers" "$(as_user sandtrail calls first)"

# The call makes what follows it a finding, unless that is known to come from outside.
docker network create inner >/dev/null
mounts=$(recipe "An agent in Docker" 2 | grep -o -- '-v [^ ]*\( sandtrail[^ ]*\)\?' | paste -sd ' ')
cp --parents /lib/x86_64-linux-gnu/libgcc_s.so.1 /srv/project
echo '{"id":1,"method":"tools/call","params":{"name":"look"}}' >/srv/project/call
eval "docker run -d --name busy $RECORD --network inner $mounts -v /srv/project:/work -e LD_LIBRARY_PATH=/work/lib/x86_64-linux-gnu \
  tools sh -c 'sandtrail mcp -- sh -c \"read call; nslookup -type=a busy\" </work/call; exec sleep 9999'" >/dev/null
wait_for has_event busy '.type == "tool.end"'
docker exec busy touch /checked
wait_for has_event busy '.file.path == "/checked"'
is "docker exec is labelled" "harness true" "$(events busy 'select(.file.path == "/checked") | .cause.reason, .cause.outside')"
is "a look-up through Docker's resolver is one query" "53 busy" "$(events busy 'select(.net.address == "127.0.0.11" or .dns) | .net.port // .dns.name')"

source darkshell.sh

is "docker exec raised no finding" "" "$(events busy 'select(.finding and .cause.outside) | .finding.rule')"
docker kill busy >/dev/null
systemctl stop docker 2>/dev/null
sleep 5
is "Docker stays stopped" inactive "$(systemctl is-active docker)"
is "a stopped Docker is no fault" 0 "$(status_of sandtrail status)"
