# A container that is recorded across an upgrade of the package, a restart of Docker and a reboot.
source common.sh

# It numbers the files that it makes. The count outlives it, so no number is used twice.
WRITER='while :; do n=$(ls /work | wc -l); echo >/work/$n; sleep 2; done'
newest() { echo $(($(ls /srv/work | wc -l) + 1)); }
wait_for_more() { wait_for has_event steady ".file.path == \"/work/$(newest)\""; }

if [ ! -e /root/has-rebooted ]; then
  install_sandtrail old.deb
  systemctl enable --quiet --now docker
  import_image
  mkdir /srv/work
  sandtrail run --name by-old-run -- touch /tmp/made
  docker run -d --name steady $RECORD --network none --restart always --stop-timeout 1 -v /srv/work:/work tools sh -c "$WRITER" >/dev/null
  wait_for_more
  dpkg --install --force-confnew sandtrail.deb >/dev/null
  wait_for_more
  is "the trail goes on after the upgrade, with a gap" "restart" "$(events steady 'select(.gap) | .gap.reason')"
  systemctl restart docker
  wait_for_more
  echo $failures >/root/has-rebooted
  systemctl reboot
  sleep 600
fi

failures=$(cat /root/has-rebooted)
wait_for_more
docker stop steady >/dev/null
wait_for has_state steady stopped
is "the old release's trail opens" "/tmp/made" "$(events by-old-run 'select(.file.created) | .file.path')"
sandtrail sandboxes --json | jq -r 'select(.name == "steady") | .id' | xargs -n 1 sandtrail events --all --json >events.jsonl
is "every file is in a trail, or within a gap" "" "$(python3 - <<'END'
import datetime, json, os

events = [json.loads(line) for line in open("events.jsonl")]
seconds = lambda text: datetime.datetime.fromisoformat(text[:23] + "+00:00").timestamp()
seen = {event["file"]["path"] for event in events if "file" in event}
gaps = [(seconds(event["gap"]["since"]), seconds(event["time"])) for event in events if "since" in event.get("gap", {})]
for name in os.listdir("/srv/work"):
    made = os.stat(f"/srv/work/{name}").st_mtime
    if f"/work/{name}" not in seen and not any(start - 0.1 <= made <= end + 0.1 for start, end in gaps):
        print(name, end=" ")
END
)"
