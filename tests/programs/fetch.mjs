// Fetches an HTTPS URL through the proxy in HTTPS_PROXY: node fetch.mjs URL
// Node.js 20 does not heed that variable by itself.

import http from "node:http";
import https from "node:https";

const url = new URL(process.argv[2]);
const proxy = new URL(process.env.HTTPS_PROXY);
const login = Buffer.from(decodeURIComponent(`${proxy.username}:${proxy.password}`)).toString("base64");
const headers = proxy.username ? { "Proxy-Authorization": `Basic ${login}` } : {};

http
  .request({ host: proxy.hostname, port: proxy.port, method: "CONNECT", path: url.host, headers })
  .on("connect", (reply, socket) => {
    if (reply.statusCode !== 200) process.exit(1);
    https.get(url, { socket, agent: false, rejectUnauthorized: false }, (page) => page.resume());
  })
  .end();
