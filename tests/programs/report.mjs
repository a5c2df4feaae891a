// Opens a report in Chromium and uses it: report.mjs PACKAGES FILE [WORD]
// Prints what it saw as JSON. With WORD, it also searches for that, and goes on by keyboard.
// If E2E_SCREENSHOTS names a folder, pictures of the page are saved there.
import { createRequire } from "node:module";
import { existsSync } from "node:fs";
import { basename, dirname } from "node:path";
import { pathToFileURL } from "node:url";

const [packages, file, word] = process.argv.slice(2);
const { chromium } = createRequire(`${packages}/`)("playwright-core");
const executablePath = process.env.PATH.split(":").map((folder) => `${folder}/chromium`).find(existsSync);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage({ colorScheme: "light", viewport: { width: 1200, height: 900 } });
const seen = { complaints: [], requests: 0 };
page.on("console", (message) => seen.complaints.push(message.text()));
page.on("pageerror", (error) => seen.complaints.push(error.message));
page.on("request", () => seen.requests++);

const began = performance.now();
await page.goto(pathToFileURL(file).href);
await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(done))));
seen.milliseconds = Math.round(performance.now() - began);
seen.answers = await page.locator(".answers strong").allTextContents();
seen.foreign = await page.locator("main :is(img, script, iframe, style)").count();
seen.isGreen = (await page.locator(".answers .clear").count()) > 0;
seen.changes = await page.locator("#changes > ul > .item").evaluateAll((rows) => rows.map((row) => row.innerText.replace(/\s+/g, " ")));
const picture = async (name) => {
  const folder = process.env.E2E_SCREENSHOTS;
  if (folder) await page.screenshot({ path: `${folder}/${basename(dirname(dirname(file)))}-${name}.png`, fullPage: name === "phone" });
};
await picture("desk");

if (word) {
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const rows = page.locator("#timeline .item:visible");
  seen.rows = [await rows.count()];
  await press("/", ...word);
  seen.rows.push(await rows.count());
  seen.match = await page.locator("#timeline .match mark").allTextContents();
  await picture("search");
  await page.locator("#timeline .item:visible summary").focus();
  await press("Enter");
  seen.opened = await page.locator("#timeline details[open]").innerText();
  const light = await background();
  await press("Escape", "t");
  seen.rows.push(await rows.count());
  seen.hasTwoThemes = light !== (await background());

  // The row is remembered when the focus has gone elsewhere.
  const focused = () => page.evaluate(() => document.activeElement.innerText.match(/#\d+/)?.[0]);
  await page.locator("#theme").focus();
  await press("k");
  seen.previous = await focused();
  await press("/", ...word, "Enter", "/", ..."fail");
  seen.failed = await rows.count();
  await press("Escape");

  // The address names the open call. It opens that call in this tab, and again after a reload.
  const open = () => page.locator("#timeline .item:has(> details[open])").evaluateAll((items) => items.map((it) => `#${it.id}`));
  await page.waitForFunction(() => location.hash);
  seen.hasAddress = (await open()).includes(new URL(page.url()).hash);
  const other = `#${await page.locator("#timeline .item[id]").first().getAttribute("id")}`;
  await page.evaluate((hash) => (location.hash = hash), other);
  await page.waitForSelector(`${other} > details[open]`);
  await page.reload();
  seen.reopens = String(await open()) === other;
  seen.keepsTheme = light !== (await background());
  await press("t", "/", ...word);
}
await page.setViewportSize({ width: 375, height: 700 });
seen.overflows = await page.evaluate(() => document.documentElement.scrollWidth > innerWidth);
await page.keyboard.press("Escape");
await picture("phone");
console.log(JSON.stringify(seen));
await browser.close();
