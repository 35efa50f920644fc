// Keeps a page of `sweep serve` up to date, by replacing its <main> when the server has a new version.
const POLL_INTERVAL_MS = 2000;
let pageVersion = document.currentScript.dataset.version, isPointerDown = false;
for (const type of ["pointerdown", "pointerup", "pointercancel"]) {
  document.addEventListener(type, ({button}) => isPointerDown = type === "pointerdown" && button === 0, true);
}

// An element with data-persistent is reused, and one with data-scroll keeps its scroll position.
function replaceContent(newMain) {
  const main = document.querySelector("main"), focusedElement = document.activeElement, {scrollX, scrollY} = window;
  const scrollPositions = [...main.querySelectorAll("[data-scroll]")].map(({id, scrollLeft, scrollTop}) => [id, scrollLeft, scrollTop]);
  for (const element of main.querySelectorAll("[data-persistent]")) newMain.querySelector(`#${element.id}`)?.replaceWith(element);
  main.replaceWith(newMain);
  document.dispatchEvent(new Event("contentupdate"));
  focusedElement.focus({preventScroll: true});
  for (const [id, left, top] of scrollPositions) document.getElementById(id)?.scrollTo(left, top);
  scrollTo(scrollX, scrollY);
}

async function updatePage() {
  const response = await fetch(location.href, {headers: {"If-None-Match": `"${pageVersion}"`}}).catch(() => null);
  document.getElementById("offline").hidden = [200, 304].includes(response?.status);
  if (response?.status !== 200) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (isPointerDown || getSelection().toString()) return;  // a replacement would cancel the click or the text selection
  pageVersion = page.querySelector("script[data-version]").dataset.version;
  replaceContent(document.adoptNode(page.querySelector("main")));
}

(async () => {
  while (true) {
    await new Promise(resolve => setTimeout(resolve, POLL_INTERVAL_MS));
    if (!document.hidden) await updatePage().catch(console.error);
  }
})();
