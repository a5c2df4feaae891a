// Opens a report in Chromium and uses it: report.mjs PACKAGES FILE [WORD]
// Prints what it saw as JSON. With WORD, it also searches for that, and goes on by keyboard.
import { createRequire } from "node:module";
import { existsSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [packages, file, word] = process.argv.slice(2);
const { chromium } = createRequire(`${packages}/`)("playwright-core");
const executablePath = process.env.PATH.split(":").map((folder) => `${folder}/chromium`).find(existsSync);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage({ colorScheme: "light" });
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

if (word) {
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const rows = page.locator("#timeline .item:visible");
  seen.rows = [await rows.count()];
  await press("/", ...word);
  seen.rows.push(await rows.count());
  await press("Enter", "k", "Enter");
  seen.opened = await page.locator("#timeline details[open]").innerText();
  const light = await background();
  await press("Escape", "t");
  seen.rows.push(await rows.count());
  seen.hasTwoThemes = light !== (await background());
  await page.setViewportSize({ width: 375, height: 700 });
  seen.overflows = await page.evaluate(() => document.documentElement.scrollWidth > innerWidth);
}
console.log(JSON.stringify(seen));
await browser.close();
