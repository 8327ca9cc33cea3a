// Changes an element into another in place, so that scrolling, focus and typed text survive.

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  const isIncluded = old.dataset.include && old.dataset.include === fresh.dataset.include;
  const isInUse = old.matches("select:focus");
  if (isIncluded || isInUse || old.isEqualNode(fresh)) return;
  morphAttributes(old, fresh);
  morphChildren(old, fresh);
}

function morphAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // What is unfolded and how far the graph is zoomed are the reader's choices.
    if (name === "open" || name === "style" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

// A child with a key is matched by it, and any other by its place.
function morphChildren(old, fresh) {
  let next = old.firstChild;
  const removeUntil = (end) => {
    while (next !== end) {
      const gone = next;
      next = next.nextSibling;
      gone.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    let match = next;
    while (keyOf(child) && match && keyOf(match) !== keyOf(child)) match = match.nextSibling;
    if (match?.nodeName === child.nodeName && keyOf(match) === keyOf(child)) {
      removeUntil(match);
      next = match.nextSibling;
      morph(match, child);
    } else {
      old.insertBefore(child, next);
    }
  }
  removeUntil(null);
}

// What a node stands for. A node is never changed into one with another key, so a button that has
// the focus, or an option that is chosen, never comes to mean something else.
function keyOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return null;
  if (node.matches("option")) return `option ${node.value}`;
  if (node.matches("form[method=post]")) {
    const fields = [...node.querySelectorAll("input[type=hidden]")].map((field) => field.value);
    return JSON.stringify([node.getAttribute("action"), ...fields]);
  }
  // Not `node.id`, which on a form is its field of that name.
  return node.getAttribute("id") ?? node.getAttribute("data-key");
}
