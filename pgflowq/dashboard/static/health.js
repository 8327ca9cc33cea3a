// Says on the page when it is out of date, and why.
//
// A page may refresh seldom or never, so a ping that costs next to nothing watches for an outage.
// Its interval and patience add up to less than five seconds.
import { load } from "./requests.js";

const PING_INTERVAL_MS = 1500;
const PING_PATIENCE_SECONDS = 3;

const banner = document.getElementById("stale");
let updatedAt = new Date();
let outage = null;
let refreshTrouble = null;

export function isInOutage() {
  return outage !== null;
}

export function noteRefreshed() {
  updatedAt = new Date();
  noteRefreshTrouble(null);
}

export function noteRefreshTrouble(message) {
  refreshTrouble = message;
  showBanner();
}

// Pings until the page is left, and calls `onRecovery` at the end of each outage.
export async function watchForOutages(url, onRecovery, startsInOutage) {
  let hasFailed = startsInOutage;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, PING_INTERVAL_MS));
    if (document.hidden) continue;
    outage = await load(url, { patience: PING_PATIENCE_SECONDS }).then(
      () => null,
      (error) => error.message,
    );
    showBanner();
    if (hasFailed && !outage) onRecovery();
    hasFailed = isInOutage();
  }
}

function showBanner() {
  if (!banner) return;
  const trouble = outage ?? refreshTrouble;
  const time = updatedAt.toISOString().slice(11, 19);
  const text = trouble ? `${trouble} This page shows how things stood at ${time} UTC.` : "";
  // A screen reader would read the same words out again.
  if (banner.textContent !== text) banner.textContent = text;
}
