# Real Claude Code in a container, by the manual's recipes.
source common.sh
PATIENCE=600

install_sandtrail
prepare_claude_code
systemctl start docker
import_image
# The image has the agent's settings, as one for real use would. Its model is reached through Docker's bridge.
gateway=172.17.0.1
busybox nc -ll -p 8901 -e busybox nc 127.0.0.1 8900 &
printf 'FROM tools\nENV %s\n' "${CLAUDE_CODE_SETTINGS[*]} ANTHROPIC_BASE_URL=http://$gateway:8901" | docker build --quiet -t my-agent - >/dev/null

mkdir /srv/project
docker_recipe=$(recipe "An agent in Docker" 1)
proxy_recipe=$(recipe "The proxy for containers" 1)
cd /srv/project
bash -ec "$docker_recipe"
wait_for has_state fix-login stopped
is "Claude Code's changes in a container are its two files, with their calls" "$CLAUDE_CODES_CHANGES" "$(changes fix-login)"
is "it raised no finding" "" "$(events fix-login 'select(.finding) | .finding.summary')"

rm -f ./*
UPSTREAM=http://127.0.0.1:8900 bash -ec "$proxy_recipe"
wait_for has_state proxied stopped
is "the proxy's requests go to the container's trail" "toolu_mock0x0x0 toolu_mock0x1x0" \
  "$(events proxied 'select(.source == "proxy" and .type == "inference.end") | .inference.calls[]?')"
