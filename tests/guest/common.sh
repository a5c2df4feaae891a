# What the guest's scenarios share. Each runs as root in /root/job, and goes on after a check that fails.
set -uo pipefail

CONFIG=/etc/sandtrail/config.toml
RECORD=--label=sandtrail.record=true
failures=0
trap 'status=$?; [ $failures = 0 ] || show_logs; exit $((status || failures))' EXIT

show_logs() {
  journalctl -u sandtrail -n 20 --no-pager
  sandtrail sandboxes
  systemctl is-active --quiet docker && docker ps --all && docker ps --all --quiet | xargs -rn 1 docker logs --tail 10
  tail -n 10 ./*.log
}

# is WHAT EXPECTED FOUND
is() {
  if [ "$2" = "$3" ]; then
    echo "ok      $1 (${SECONDS} s)"
  else
    printf 'FAILED  %s\n  expected: %s\n  found:    %s\n' "$1" "$2" "$3"
    failures=$((failures + 1))
  fi
}

# has WHAT PART TEXT
has() {
  if [[ $3 == *"$2"* ]]; then is "$1" "" ""; else is "$1" "text with: $2" "$3"; fi
}

status_of() {
  "$@" >&2
  echo $?
}

# Emulation is slow, so the limit is far beyond what any step needs.
wait_for() {
  local deadline=$((SECONDS + ${PATIENCE:-150}))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { is "waiting for: $*" "success" "a timeout"; exit 1; }
    sleep 1
  done
}

has_state() { sandtrail sandboxes --json | jq -es "any(.name == \"$1\" and .state == \"$2\")"; }

# events SANDBOX FILTER prints what a jq filter makes of the sandbox's events, on one line.
events() { sandtrail events --all --json "$1" | jq -r "$2" | paste -sd ' '; }
has_event() { [ -n "$(events "$1" "select($2) | .seq")" ]; }

changes() { sandtrail changes --json "$1" | jq -r 'select(.fold != "agent") | [.path, (.calls // [] | .[])] | join(":")' | sort | paste -sd ' '; }

# recipe HEADING NUMBER prints a block of code from the manual's recipes.
recipe() {
  awk -v heading="## $1" -v wanted="$2" '
    /^## / { is_inside = $0 == heading }
    is_inside && /^```/ { fences++; next }
    is_inside && fences == 2 * wanted - 1' recipes.md
}

install_sandtrail() {
  dpkg --install "${1:-sandtrail.deb}" >/dev/null && systemctl enable --quiet --now sandtrail
}

import_image() { tar -C /usr/local/share/image -c . | docker import - tools >/dev/null; }

# Adds Claude Code to the image's files, and starts a model for which it writes two files in /work.
prepare_claude_code() {
  ln claude /usr/local/share/image/bin/claude
  mkdir /usr/local/share/image/root
  cat >turns.json <<'END'
[{"calls": [{"name": "Write", "args": {"file_path": "/work/one.txt", "content": "1"}}]},
 {"calls": [{"name": "Bash", "args": {"command": "echo 2 > two.txt"}}]},
 {"text": "done"}]
END
  python3 scripted_model.py 8900 turns.json >model.log &
}
CLAUDE_CODE_SETTINGS=(ANTHROPIC_API_KEY=made-up CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 HOME=/root SHELL=/bin/bash)
CLAUDE_CODES_CHANGES="/work/one.txt:toolu_mock0x0x0 /work/two.txt:toolu_mock0x1x0"
